"""``upload FOLDER URL``, ``download URL FOLDER`` and ``delete URL``, as boto3 does them."""

import sys
from pathlib import Path

import boto3

if __name__ == "__main__":
    job, *places = sys.argv[1:]
    url, *folder = places[::-1] if job == "upload" else places
    name, _, prefix = url.removeprefix("s3://").partition("/")
    bucket = boto3.resource("s3").Bucket(name)
    if job == "upload":
        for path in filter(Path.is_file, Path(*folder).rglob("*")):
            bucket.upload_file(str(path), f"{prefix}/{path.relative_to(*folder)}")
    else:
        for each in bucket.objects.filter(Prefix=f"{prefix}/"):
            if job == "delete":
                each.delete()
            elif not each.key.endswith("/"):
                path = Path(*folder, each.key.removeprefix(f"{prefix}/"))
                path.parent.mkdir(parents=True, exist_ok=True)
                bucket.download_file(each.key, str(path))
