"""The Celery workers that build and measure trials."""
