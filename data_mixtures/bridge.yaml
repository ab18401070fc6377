format_version: 1
description: Bridge alone.
sources:
  - {source: bridge, weight: 1}
