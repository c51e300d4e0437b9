"""Alembic revisions, in one folder for each service. A released file is never edited."""
