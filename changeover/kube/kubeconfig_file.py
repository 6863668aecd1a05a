"""One kubeconfig file, with its paths made absolute. Its entries hold secrets, so no error quotes them."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from changeover.api.errors import Refused


def _beside_the_file(path: str, info: ValidationInfo) -> str:
    return str(info.context["folder"] / path) if info.context else path


def _command(command: str, info: ValidationInfo) -> str:
    """A bare name is looked for on the PATH."""
    return _beside_the_file(command, info) if "/" in command else command


_Path = Annotated[str, AfterValidator(_beside_the_file)]


class _Entry(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        serialize_by_alias=True,
        frozen=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, fields: Any) -> Any:
        """To kubectl, null and the empty string both mean that a field is not set."""
        return {k: v for k, v in fields.items() if v not in (None, "")} if isinstance(fields, dict) else fields


class Variable(_Entry):
    name: str
    value: str = ""


class Exec(_Entry):
    command: Annotated[str, AfterValidator(_command)] = ""
    args: list[str] = []
    env: list[Variable] = []
    api_version: str = Field("", alias="apiVersion")
    install_hint: str = Field("", alias="installHint")
    interactive_mode: str = Field("IfAvailable", alias="interactiveMode")
    provide_cluster_info: bool = Field(False, alias="provideClusterInfo")


class AuthProvider(_Entry):
    name: str = ""
    config: dict[str, str] = {}


class Impersonation(_Entry):
    as_user: str = Field("", alias="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class User(Impersonation):
    token: str = ""
    token_file: _Path = Field("", alias="tokenFile")
    client_certificate: _Path = ""
    client_certificate_data: str = ""
    client_key: _Path = ""
    client_key_data: str = ""
    username: str = ""
    password: str = ""
    auth_provider: AuthProvider | None = None
    exec: Exec | None = None

    @property
    def plugin(self) -> Exec | None:
        """The exec plugin to run. kubectl does not run it for a user who has other credentials."""
        others = (self.token, self.token_file, self.username, self.client_certificate, self.client_certificate_data)
        return None if any(others) else self.exec


class Extension(_Entry):
    name: str = ""
    extension: Any = None


class Endpoint(_Entry):
    """An entry of `clusters`."""

    server: str = ""
    certificate_authority: _Path = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: list[Extension] = []


class Context(_Entry):
    cluster: str = ""
    user: str = ""
    namespace: str = "default"


class _Named(_Entry):
    name: str = ""
    context: Context = Field(default_factory=Context)
    cluster: Endpoint = Field(default_factory=Endpoint)
    user: User = Field(default_factory=User)


class Kubeconfig(_Entry):
    current_context: str = ""
    contexts: list[_Named] = []
    clusters: list[_Named] = []
    users: list[_Named] = []


def read(path: Path) -> Kubeconfig:
    try:
        document = yaml.load(path.read_bytes(), yaml.CSafeLoader) or {}
        config = Kubeconfig.model_validate(document, context={"folder": path.parent})
    except FileNotFoundError:
        raise Refused(f"the kubeconfig {path} does not exist") from None
    except OSError as error:
        raise Refused(f"cannot read the kubeconfig {path}: {error.strerror}") from None
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "its top level"
        raise Refused(f"{path} is not a kubeconfig: {field} is missing or has the wrong type") from None
    except (yaml.YAMLError, ValueError) as error:
        place = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise Refused(f"the kubeconfig {path} is not valid YAML{place}") from None
    for kind, entries in (("contexts", config.contexts), ("clusters", config.clusters), ("users", config.users)):
        for name, count in Counter(entry.name for entry in entries).items():
            if count > 1:
                raise Refused(f"the kubeconfig {path} has {count} {kind} named {name!r}")
    return config
