"""The result file, its summary, plots, report and exports."""
