"""Our models cross Temporal as plain JSON, so that they work under whichever data converter a team has."""

from typing import Any

from temporalio.converter import TransferTypeConverter, transfer_type_convertible
from temporalio.exceptions import ApplicationError

from changeover.api.errors import Refused
from changeover.api.requests import Model
from changeover.api.results import Data


def parse_request[M: Model](model: type[M], value: Any) -> M:
    """Bad input ends the workflow at once. Any other kind of error would have Temporal retry it for ever."""
    try:
        return model.parse(value)
    except Refused as error:
        raise ApplicationError(str(error), type="Refused", non_retryable=True) from None


class _Requests(TransferTypeConverter[Model, Any]):
    def to_transfer_type(self, value: Model) -> Any:
        return value.json_value()

    def from_transfer_type(self, value: Any, type_hint: type[Model]) -> Model:
        return parse_request(type_hint, value)


class _Data(TransferTypeConverter[Data, Any]):
    def to_transfer_type(self, value: Data) -> Any:
        return value.json_value()

    def from_transfer_type(self, value: Any, type_hint: type[Data]) -> Data:
        return type_hint.model_validate(value)


transfer_type_convertible(_Requests)(Model)
transfer_type_convertible(_Data)(Data)
