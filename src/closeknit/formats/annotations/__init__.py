"""Pods' annotations. Their authors are not trusted."""
