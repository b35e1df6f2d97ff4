"""One interface to a local disk, a shared filesystem or S3, with the cache and run leases built on it."""
