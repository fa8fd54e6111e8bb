"""The paper's eight claims: what is measured, how it is judged, and how firm each verdict is.

The experiments themselves are the chapters' own cells, which ``reruns`` executes on other seeds.
"""
