"""What users do with datasets and results: import, draft, audit, review, resize, teleoperate and compare."""
