"""Sources, samples, order and batches; augmentation."""
