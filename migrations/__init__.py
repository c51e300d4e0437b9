"""Alembic revisions, in one folder for each service. What a released one does is never changed."""
