"""MuJoCo stand-ins for robots whose recordings are private."""
