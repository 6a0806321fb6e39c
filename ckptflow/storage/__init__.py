"""Access to local disks, S3 buckets and the Hub. Nothing above this package opens a path."""

from ckptflow.storage.base import Destination, File, Stamp, Storage
from ckptflow.storage.place import STORAGES, Place, existing_place, short_path, user_place

__all__ = [
    "STORAGES", "Destination", "File", "Place", "Stamp", "Storage", "existing_place", "short_path",
    "user_place",
]  # fmt: skip
