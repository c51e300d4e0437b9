"""HTTP plumbing: tokens, bodies, paging and problems."""
