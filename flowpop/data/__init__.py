"""Reading, checking and downloading the data: events' posteriors, injections and triggers.

`samples` has the containers that the rest of flowpop works with, and `sources` loads them from the
files that a configuration names.
"""
