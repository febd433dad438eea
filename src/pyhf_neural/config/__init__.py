"""The analysis file, as pydantic models."""
