"""Building URLs from the fields of an Airflow connection."""

from urllib.parse import quote, urlencode, urlsplit

from airflow.sdk import Connection


def http_url(connection: Connection) -> str | None:
    """Return the connection's URL. Airflow keeps a URI's port apart, and its path as `schema`."""
    if not connection.host:
        return None
    host, path = connection.host.strip(), connection.schema or ""
    if path in ("http", "https"):  # as in Airflow's own HTTP connections
        host, path = host if "://" in host else f"{path}://{host}", ""
    url = urlsplit(host)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError(f"The host of connection {connection.conn_id!r} must begin with https://.")
    if connection.port and url.port is None:
        url = url._replace(netloc=f"{url.netloc}:{connection.port}")
    if path and not url.path.strip("/"):
        url = url._replace(path=path)
    return url.geturl()


def is_postgres(connection: Connection) -> bool:
    return connection.conn_type in ("postgres", "postgresql")


def postgres_url(connection: Connection) -> str:
    """Return the connection's URL, with only those extras that libpq accepts as options."""
    from psycopg import pq

    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    options = {name: value for name, value in connection.extra_dejson.items() if name in known}
    if connection.host:
        options["host"] = connection.host
    if connection.port:
        options["port"] = connection.port
    user, password, name = (
        quote(part or "", safe="")
        for part in (connection.login, connection.password, connection.schema)
    )
    login = f"{user}:{password}@" if password else f"{user}@" if user else ""
    return f"postgresql://{login}/{name}?{urlencode(options, quote_via=quote)}"
