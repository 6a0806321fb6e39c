"""From logical tensors to a published folder: plan, stage, write, record, rename into place."""
