"""Which policy is better: posteriors, tests and a report, from logs and spreadsheets. It needs no JAX or MuJoCo."""
