greeting: Welcome.
