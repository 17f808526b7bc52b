"""Credentials, requests and watches: the one importer of kubernetes_asyncio."""
