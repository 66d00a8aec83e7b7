"""The package version, which every stored result records."""

VERSION = "0.3.0"
