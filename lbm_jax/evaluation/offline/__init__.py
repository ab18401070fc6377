"""`lbm eval --offline`: a policy against recorded episodes that it never trained on."""
