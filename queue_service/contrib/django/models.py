"""Our tables have no models. But Django tells only an app with this module of a migration."""
