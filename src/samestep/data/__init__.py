"""The data path: files -> records -> examples -> tokens -> packed rows -> a step's rows -> micro-batches."""
