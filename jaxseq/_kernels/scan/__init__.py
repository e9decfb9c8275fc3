"""Segmented prefix scans."""
