"""The policy server, which speaks openpi's protocol, and its log of requests."""
