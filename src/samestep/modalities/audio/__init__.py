"""Audio building blocks: decoding clips, computing features, and scoring transcripts."""
