"""Models that take images or audio through a transformers processor.

    records -> encoding -> corpus -> inputs -> passes -> loss

The processor sees each record twice. While the data is prepared it gives the tokens, with an image's or a clip's
places among them, so that lengths, shares and mixtures are those of text. Ahead of a step it gives the rest.
"""
