"""Imported last by the server of `children`, so that no child walks and copies its objects."""

import gc

gc.freeze()
