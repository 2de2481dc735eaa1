"""Decides what each step computes. It never touches a device."""
