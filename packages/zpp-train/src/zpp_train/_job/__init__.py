"""Joining the job, agreeing on errors, and naming failures."""
