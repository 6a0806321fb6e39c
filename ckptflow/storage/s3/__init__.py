"""``s3://bucket/prefix``, in any store that speaks S3."""

from ckptflow.storage.s3.bucket import Buckets

__all__ = ["Buckets"]
