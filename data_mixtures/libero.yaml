format_version: 1
description: LIBERO's four suites, each in proportion to its frames.
size_exponent: 1
sources:
  - {source: libero_spatial}
  - {source: libero_object}
  - {source: libero_goal}
  - {source: libero_10}
