"""Rendering of computed results as HTML reports, CSV files and console text. No model runs here."""
