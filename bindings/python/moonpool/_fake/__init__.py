"""What a job needs on the fake GPU. Nothing else imports it: `run --fake` and `fit` name it in MOONPOOL_STARTUP."""
