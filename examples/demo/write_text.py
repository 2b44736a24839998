"""Writes the language reference that comes with Python as JSON Lines, one topic a line."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

file = Path(sys.argv[1])
file.parent.mkdir(parents=True, exist_ok=True)
file.write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()), encoding="utf-8")
