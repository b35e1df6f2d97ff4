"""The HTTP API and its Ray Serve deployment.

A request passes `middleware`, `routes` and the ingress in `deployment`, and is answered by the
`predictor` or the `explainer`. Only `deployment`, `predictor` and `server` import Ray.
"""
