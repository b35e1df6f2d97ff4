"""The Ray session, the actor pool and Ray Train."""
