"""What a stream's tables become: tensors, in this process or in workers, or a Ray dataset."""
