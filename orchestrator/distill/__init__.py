"""Distils a teacher's answers into a student, and gives items Semantic IDs. Only `training` runs beside torch."""
