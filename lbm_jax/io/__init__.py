"""Files: paths, storage on disks and in buckets, locks, the cache, checked YAML and JSON, and users' code."""
