"""Several engines on Ray Serve, behind the same routes as one."""
