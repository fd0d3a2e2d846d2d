"""HTTP plumbing: connections, access control, request bodies and event streams."""
