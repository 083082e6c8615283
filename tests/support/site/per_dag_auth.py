"""Provides an auth manager with users whose token lists their permissions.

Airflow's simple auth manager has no permissions for single DAGs.
"""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager
from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser

# In a token, this prefix is followed by a comma-separated list of DAG ids, "logs" and "gpus".
PREFIX = "may:"


class PerDagAuthManager(SimpleAuthManager):
    async def get_user_from_token(self, token):
        if token.startswith(PREFIX):
            return SimpleAuthManagerUser(username=token, role=None)
        return await super().get_user_from_token(token)

    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if user.role:
            return super().is_authorized_dag(method=method, user=user, details=details)
        rights = set(filter(None, user.username.removeprefix(PREFIX).split(",")))
        needed = {
            details and details.id,
            "logs" if access_entity and access_entity.value == "TASK_LOGS" else None,
        }
        return bool(rights) and needed - {None} <= rights

    def is_authorized_view(self, *, access_view, user):
        return bool(user.role) or "gpus" in user.username.removeprefix(PREFIX).split(",")
