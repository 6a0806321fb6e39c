"""Proof and diagnosis: fingerprints, verification, the logits check and diff."""
