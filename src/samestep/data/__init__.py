"""From files to batches: records -> examples -> a cached corpus -> rows -> an order -> passes."""
