"""Tokenizer, chat template, detokenizer, stop strings and reply parsers."""
