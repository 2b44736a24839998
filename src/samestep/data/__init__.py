"""From files to batches: records -> examples -> a store -> rows -> sources -> a plan -> passes."""
