"""What a run trains on, and the model that takes it: text, speech, media through a processor, or a user's parts."""
