"""The stages that read several pipelines."""
