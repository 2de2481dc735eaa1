"""The optional back end for decoders that Greenroom lacks: transformers' own model over our paged cache."""
