"""Simulated observing runs, whose true population is known.

The simulated search is simple enough that its likelihood is known exactly. So a correct analysis of
it gives exactly calibrated posteriors, and any departure shows a fault in the analysis.
"""
