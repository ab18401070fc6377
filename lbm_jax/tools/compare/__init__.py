"""Compares policies from logs and spreadsheets, with posteriors, tests and a report. It needs no JAX or MuJoCo."""
