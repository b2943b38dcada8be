"""The papermill engine for chapters: known parameters, this interpreter, and complete execution."""

from typing import Any

from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from papermill.engines import NBClientEngine, papermill_engines
from traitlets.config import Config

from paperlib.cli.chapters import list_parameter_names
from paperlib.errors import PaperlibError, UnknownChoiceError

ENGINE_NAME = "paperlib"
# papermill injects the first two. The files in params/ set the others, for every chapter.
IMPLICIT_PARAMETERS = {"PAPERMILL_INPUT_PATH", "PAPERMILL_OUTPUT_PATH", "scale", "images", "draws"}


class CurrentInterpreterKernelManager(AsyncKernelManager):
    """Starts `python3` in `sys.executable`, even if another environment registered that name."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.kernel_name == NATIVE_KERNEL_NAME:
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])


class ChapterEngine(NBClientEngine):  # type: ignore[misc]
    output_path: str | None = None  # of the latest execution, with any {parameter} substituted

    @classmethod
    def execute_notebook(cls, nb: Any, kernel_name: str, **options: Any) -> Any:
        valid_names = list_parameter_names(nb)
        for name in nb.metadata.papermill["parameters"]:
            if name not in valid_names and name not in IMPLICIT_PARAMETERS:
                raise UnknownChoiceError("parameter", name, valid_names)
        kernel_names = KernelSpecManager().find_kernel_specs()
        if kernel_name.lower() not in kernel_names:
            raise UnknownChoiceError("kernel", kernel_name, kernel_names)
        cls.output_path = nb.metadata.papermill["output_path"]
        options["kernel_manager_class"] = CurrentInterpreterKernelManager
        options["config"] = Config(KernelManager=Config(transport_encryption="auto"))
        # Otherwise the kernel logs a stack trace when it is shut down in the middle of a cell.
        options["extra_arguments"] = ["--log-level=CRITICAL"]
        try:
            notebook = super().execute_notebook(nb, kernel_name, **options)
        except CellTimeoutError:
            raise PaperlibError("A cell exceeded --execution-timeout. Increase it.") from None
        except DeadKernelError:
            raise PaperlibError(
                "The kernel was terminated, most often because the machine ran out of memory. "
                "Finished work is stored, and the same command resumes."
            ) from None
        for cell in notebook.cells:
            for output in cell.get("outputs", ()):
                if output.get("ename") == "SystemExit":  # papermill treats exit(0) as success
                    raise PaperlibError("The notebook exited before the end of its last cell.")
        return notebook


papermill_engines.register(ENGINE_NAME, ChapterEngine)
